name: h20-96gb
memory_mib: 97871
capability: [9, 0]
bandwidth_gbps: 4000
