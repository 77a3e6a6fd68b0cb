"""What people see of a run: its page, its figures and numbers, and its log in a tracker."""
