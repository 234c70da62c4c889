"""The command line: flags, their checks, and printing. Internal, and none of it is the method."""
