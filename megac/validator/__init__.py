"""Certify a schedule. This package imports `ir` alone, so it shares no logic with the scheduler."""
