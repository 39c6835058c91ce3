_target_: shardwright.pipelines.launchers.Mpi
workers: null
