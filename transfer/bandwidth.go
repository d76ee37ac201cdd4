package transfer

import (
	"context"
	"time"

	"golang.org/x/time/rate"
)

// MinBandwidth is the lowest limit, in bytes a second, at which chunks still flow steadily.
const MinBandwidth = 2 * chunkSize

// Bandwidth is shared by Clients, chunk by chunk in the order in which they ask.
// In any span of time they send no more than its rate allows, plus one chunk.
// A nil Bandwidth is unlimited.
type Bandwidth rate.Limiter

// NewBandwidth returns nil for a rate of zero.
func NewBandwidth(bytesPerSecond int64) *Bandwidth {
	if bytesPerSecond == 0 {
		return nil
	}
	return (*Bandwidth)(rate.NewLimiter(rate.Limit(bytesPerSecond), chunkSize))
}

// take is not Limiter.WaitN, which fails ahead of a deadline and so hides its cause.
func (b *Bandwidth) take(ctx context.Context, bytes int) error {
	if b == nil {
		return nil
	}
	turn := (*rate.Limiter)(b).ReserveN(time.Now(), bytes)
	select {
	case <-time.After(turn.Delay()):
		return nil
	case <-ctx.Done():
		turn.Cancel()
		return ctx.Err()
	}
}

// Await returns when so many bytes may have been sent, by something other than a Client.
func (b *Bandwidth) Await(ctx context.Context, bytes int) error {
	for ; bytes > 0; bytes -= chunkSize {
		if err := b.take(ctx, min(bytes, chunkSize)); err != nil {
			return err
		}
	}
	return nil
}
