"""A job is one kernel: the layers that it computes, its grid, and the code for a part of that grid."""
