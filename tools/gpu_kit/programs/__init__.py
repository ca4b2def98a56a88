"""The programs behind the checks. Each prints its result as one line of JSON."""

# A program that ends with one of these gives the reason as its last line on standard error.
EXIT_SKIPPED = 77
EXIT_DOES_NOT_FIT = 78
