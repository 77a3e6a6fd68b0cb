from fedkeel.reports.run import run_and_report as conduct

__all__ = ["conduct"]
