method: fp8
group_size: null
