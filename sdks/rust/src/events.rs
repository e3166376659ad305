//! Follows the event log, and reconnects after a broken or silent connection.

use leasehold_proto::v1::{Event, FollowEventsRequest, FollowEventsResponse};
use leasehold_transport::heartbeat::{self, Watched};
use tonic::IntoRequest;

use crate::reconnect::Reconnection;
use crate::{Client, Error, Result};

/// The events as they commit, each once.
#[derive(Debug)]
pub struct EventFollower {
    client: Client,
    /// Its cursor advances as events arrive.
    position: FollowEventsRequest,
    responses: Option<Watched<FollowEventsResponse>>,
}

impl Client {
    /// Follows from where the request says. After a disconnect, it resumes where it left off.
    pub async fn follow_events(
        &self,
        request: impl IntoRequest<FollowEventsRequest>,
    ) -> Result<EventFollower> {
        let mut request = request.into_request();
        request.get_mut().heartbeats = true;
        let mut position = request.get_ref().clone();
        let response = self.events().follow_events(request).await?;
        let has_heartbeats = heartbeat::interval(response.metadata()).is_some();
        let mut responses = Watched::new(response);
        // The first heartbeat carries the cursor of the present moment.
        if has_heartbeats && let Some(first) = responses.message().await? {
            position.after_cursor = first.cursor;
        }
        Ok(EventFollower { client: self.clone(), position, responses: Some(responses) })
    }
}

impl EventFollower {
    /// The next event. It fails if the server stays away for two minutes.
    pub async fn next(&mut self) -> Result<Event> {
        let mut reconnection = Reconnection::new();
        loop {
            match self.receive().await {
                Ok(Some(event)) => return Ok(event),
                Ok(None) => reconnection = Reconnection::new(),
                Err(error) if !error.is_outage() || !self.has_position() => return Err(error),
                Err(error) => {
                    self.responses = None;
                    reconnection.pause(error).await?;
                }
            }
        }
    }

    /// Without a cursor or a start time, a reconnect would start at a later moment and miss events.
    fn has_position(&self) -> bool {
        let FollowEventsRequest { filter, after_cursor, .. } = &self.position;
        !after_cursor.is_empty() || filter.as_ref().is_some_and(|it| it.start_time.is_some())
    }

    /// `None` is a heartbeat.
    async fn receive(&mut self) -> Result<Option<Event>> {
        let responses = match &mut self.responses {
            Some(responses) => responses,
            none => {
                self.client.reconnect();
                let response = self.client.events().follow_events(self.position.clone()).await?;
                none.insert(Watched::new(response))
            }
        };
        let FollowEventsResponse { event, cursor } =
            responses.message().await?.ok_or_else(|| Error::protocol("the event stream ended"))?;
        self.position.after_cursor = event.as_ref().map_or(cursor, |it| it.cursor.clone());
        Ok(event)
    }
}
