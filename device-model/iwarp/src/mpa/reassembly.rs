//! Joining the parts of a frame that TCP has split.

/// Holds the start of one frame until the rest arrives.
#[derive(Debug, Default)]
pub(crate) struct Reassembly {
    held: Vec<u8>,
    /// The held frame has been returned, and goes at the next call.
    is_spent: bool,
}

impl Reassembly {
    /// Takes the next frame from `input`, or all of `input` if the frame is incomplete.
    ///
    /// `length_of` gives a frame's whole length from its first `N` bytes, or refuses it. A frame
    /// that is not split is not copied.
    pub(crate) fn next<'s, 'i: 's, const N: usize, E>(
        &'s mut self,
        input: &mut &'i [u8],
        length_of: impl Fn(&[u8; N]) -> Result<usize, E>,
    ) -> Result<Option<&'s [u8]>, E> {
        if std::mem::take(&mut self.is_spent) {
            self.held.clear();
        }
        if self.held.is_empty()
            && let Some(start) = input.first_chunk()
            && let Some(frame) = input.split_off(..length_of(start)?)
        {
            return Ok(Some(frame));
        }
        self.fill_to(N, input);
        let Some(start) = self.held.first_chunk() else { return Ok(None) };
        let length = length_of(start)?;
        self.fill_to(length, input);
        self.is_spent = self.held.len() == length;
        Ok(self.is_spent.then_some(&self.held))
    }

    /// Whether a frame has begun and not ended.
    pub(crate) fn is_within_frame(&self) -> bool {
        !self.is_spent && !self.held.is_empty()
    }

    fn fill_to(&mut self, length: usize, input: &mut &[u8]) {
        let wanted = length.saturating_sub(self.held.len()).min(input.len());
        self.held.extend_from_slice(input.split_off(..wanted).unwrap_or_default());
    }
}
