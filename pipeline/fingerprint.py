"""Check params.yaml, and tell DVC which stages have jobs to run or results to export."""

from unmask.jobs.stage import write_fingerprints

write_fingerprints()
