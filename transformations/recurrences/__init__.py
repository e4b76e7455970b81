"""Schedules each recurrence, together with its neighbours, as one kernel."""
