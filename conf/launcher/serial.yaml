_target_: shardwright.pipelines.launchers.Serial
idle_timeout: 1800    # seconds without progress or processor time
stage_timeout: null
