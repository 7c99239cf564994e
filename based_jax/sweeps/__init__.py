"""Many runs: choosing rates, repeating seeds, and one stored row for each."""
