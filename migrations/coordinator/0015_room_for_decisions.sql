-- A decision rewrites a page's rows all at once, with their timelines. With room beside them, it touches no index.
ALTER TABLE open_transactions SET (fillfactor = 25);
