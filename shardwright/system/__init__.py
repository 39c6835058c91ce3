"""Files, processes, MPI and errors: the part of the framework that the library shares."""
