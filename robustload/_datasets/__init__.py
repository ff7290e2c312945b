"""The four datasets, and what they share. A folder holds each of their larger jobs."""
