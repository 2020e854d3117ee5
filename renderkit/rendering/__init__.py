"""`renderkit render`: stills, videos and data sets. `plan.py` checks a request; `writers.py` renders it."""
