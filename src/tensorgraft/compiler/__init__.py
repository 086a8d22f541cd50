"""The public functions, and the decisions they make: shapes, precision, and whether accuracy holds."""
