"""The sources and steps that belong to one recipe. The work is in trainshards.tasks."""
