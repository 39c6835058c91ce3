method: int4
group_size: null
