"""Live risk from spot checks, label-free drift, their alarms, and the verdict webhook."""
