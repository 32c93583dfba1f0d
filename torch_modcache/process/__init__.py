"""What the whole process shares: forks, locks, Ctrl-C, garbage collection and patches."""
