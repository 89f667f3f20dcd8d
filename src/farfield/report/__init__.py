"""Results to tables, figures and a page. It never trains."""
