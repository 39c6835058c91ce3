_target_: shardwright.pipelines.launchers.Serial
