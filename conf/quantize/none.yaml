method: none
group_size: null
