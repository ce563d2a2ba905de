"""The text form of modules, derived from the declarations of ops and records."""
