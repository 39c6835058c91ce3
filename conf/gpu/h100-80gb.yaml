name: h100-80gb
memory_mib: 81559
capability: [9, 0]
bandwidth_gbps: 3350
