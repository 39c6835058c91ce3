_target_: shardwright.pipelines.launchers.Mpi
workers: null
hostfile: null
options: []           # more words for mpiexec, when there is a hostfile
idle_timeout: 1800    # seconds without progress or processor time
stage_timeout: null
