SELECT position FROM event_head;
