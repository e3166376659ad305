-- Notes how far the log has come by now, so that a search by time knows where to stop.
INSERT INTO event_marks SELECT position FROM event_head ON CONFLICT DO NOTHING;
