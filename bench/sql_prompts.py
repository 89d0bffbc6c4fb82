"""Prints 400 prompts of one narrow domain, to measure tuning on. Run: python -m bench.sql_prompts > sql.jsonl"""

import itertools
import json

# A table, a number in it, a category, a date, and the table that it refers to.
TABLES = """orders total status ordered_at customers
employees salary title hired_on departments
books price genre published_on authors
flights delay airline departs_at airports
invoices amount currency due_date clients
patients weight ward admitted_at doctors
tracks plays mood released_on albums
shipments cost carrier sent_at warehouses
students grade course enrolled_on schools
tickets priority queue opened_at agents
matches goals league played_on teams
rentals days city starts_on cars
readings temperature unit taken_at sensors
posts likes topic created_at users
recipes calories cuisine added_on chefs
loans balance purpose issued_on banks
bookings nights channel arrives_on hotels
films rating language premiered_on studios
harvests tonnes crop picked_on farms
donations value campaign received_at donors"""
TASKS = """Write a SQL query for the average {1} of {0} in each {2}.
In SQL, how do I find the five {0} with the highest {1}?
Join {0} to {4} in SQL, and count the rows for each of the {4}.
Write a CREATE TABLE statement for {0}, with {1}, {2} and {3}.
Which SQL statement deletes the {0} whose {3} is more than a year ago?
I need SQL that finds duplicate values of {2} in the table {0}.
Use a window function to rank {0} by {1} within each {2}.
Write a SQL update that raises {1} by ten percent for some {0}.
List the {4} that have no {0}, in PostgreSQL.
Give me the monthly sum of {1} from {0}, using the column {3}.
Add an index that speeds up filtering {0} by {2} and {3}.
Write a SQL view of the latest of the {0} for each of the {4}.
Select the {0} whose {1} is above the overall average.
How can I add a foreign key from {0} to {4} in MySQL?
Write a query with a CTE for a running total of {1} in {0}.
Insert three example rows into the SQL table {0} ({1}, {2}, {3}).
Find the second largest {1} in {0} with SQL.
Write a SQLite trigger that logs each change to {1} in {0}.
Use CASE to sort {0} into low, medium and high {1}.
Keep only each {2} that has more than ten {0}, with GROUP BY and HAVING."""

if __name__ == "__main__":
    for names, task in itertools.product(TABLES.splitlines(), TASKS.splitlines()):
        print(json.dumps({"category": "SQL", "prompt": task.format(*names.split())}))
