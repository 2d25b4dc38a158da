"""From a traced graph to a program: storage formats, recipes, the schedule, lowering and printing."""
