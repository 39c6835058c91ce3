name: a100-80gb
memory_mib: 81920
capability: [8, 0]
bandwidth_gbps: 2039
