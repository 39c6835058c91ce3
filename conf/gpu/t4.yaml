name: t4
memory_mib: 15360
capability: [7, 5]
bandwidth_gbps: 320
