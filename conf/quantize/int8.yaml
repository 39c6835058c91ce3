method: int8
group_size: null
