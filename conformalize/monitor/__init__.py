"""Monitor a stream for undercoverage, and for drift from the data that a model was calibrated on."""

from conformalize.monitor.events import Alarm, MonitorStatus
from conformalize.monitor.monitor import ExchangeabilityMonitor

__all__ = ["Alarm", "ExchangeabilityMonitor", "MonitorStatus"]
