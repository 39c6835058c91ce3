method: int8
