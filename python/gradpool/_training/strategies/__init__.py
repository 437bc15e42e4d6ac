"""The ways in which the ranks of a job exchange gradients."""
