"""Running `.tb` programs: an interpreter that is a client of the core like any workflow."""
