package settings

import (
	"errors"
	"time"
)

// Period is a flag that takes a duration of a minute or more, or 0 for no limit.
type Period time.Duration

// Set implements flag.Value.
func (p *Period) Set(text string) error {
	duration, err := time.ParseDuration(text)
	if err != nil || duration != 0 && duration < time.Minute {
		return errors.New("want a minute or more, such as 90m or 168h, or 0 for no limit")
	}
	*p = Period(duration)
	return nil
}

func (p *Period) String() string { return time.Duration(*p).String() }
