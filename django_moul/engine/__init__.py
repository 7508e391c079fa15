"""Running jobs: a supervisor forks nodes, whose dispatchers feed their slots."""
