name: h200
memory_mib: 143771
capability: [9, 0]
bandwidth_gbps: 4800
