from fedkeel.reports.doctor import doctor
from fedkeel.reports.doctor import examine_and_report as consult

__all__ = ["consult", "doctor"]
