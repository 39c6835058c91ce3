name: a100-40gb
memory_mib: 40960
capability: [8, 0]
bandwidth_gbps: 1555
