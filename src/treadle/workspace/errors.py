"""What front ends need to tell conflicts apart, without loading the code for copies."""

from treadle.kernel.errors import LandConflict


class BranchableConflict(LandConflict):
    """A conflict that does not keep the copy from landing on a branch."""
