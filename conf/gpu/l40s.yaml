name: l40s
memory_mib: 46068
capability: [8, 9]
bandwidth_gbps: 864
