name: a6000
memory_mib: 49140
capability: [8, 6]
bandwidth_gbps: 768
