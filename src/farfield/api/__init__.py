"""One function a command, joining the packages below."""
