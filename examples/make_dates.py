"""Write dates.csv and dates_test.csv: made-up dates as people write them, and in ISO form."""

import csv
import datetime
import random
from pathlib import Path

FORMS = (
    "{month} {day}, {year}",
    "{day} {month} {year}",
    "{month:.3} {day} {year}",
    "{weekday}, {day} {month:.3} {year}",
)


def main():
    draw, first = random.Random(0), datetime.date(1950, 1, 1)
    days = [first + datetime.timedelta(days) for days in draw.sample(range(30_000), 530)]
    for name, dates in (("dates.csv", days[:480]), ("dates_test.csv", days[480:])):
        with Path(__file__).with_name(name).open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["written", "iso"])
            for date in dates:
                words = {"month": f"{date:%B}", "weekday": f"{date:%A}"}
                written = draw.choice(FORMS).format(day=date.day, year=date.year, **words)
                writer.writerow([written, date.isoformat()])


if __name__ == "__main__":
    main()
