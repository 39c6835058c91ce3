method: int4
