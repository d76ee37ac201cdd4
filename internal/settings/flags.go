// Package settings holds the kinds of flag that Drover's programs check themselves.
package settings

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
)

// Bytes is a flag that takes a Kubernetes quantity, or 0 for no limit.
type Bytes struct {
	Value *int64
	// Least is the lowest limit. It also catches a forgotten unit, and "m" in place of "M".
	Least int64
}

// Set implements flag.Value.
func (b Bytes) Set(text string) error {
	quantity, err := resource.ParseQuantity(text)
	switch {
	case err != nil:
		return errors.New("want a quantity such as 500Mi or 2G")
	case !quantity.IsZero() && quantity.CmpInt64(b.Least) < 0:
		return fmt.Errorf("want at least %s, or 0 for no limit", resource.NewQuantity(b.Least, resource.BinarySI))
	case quantity.CmpInt64(math.MaxInt64/8) > 0:
		return errors.New("want less than 1Ei")
	}
	*b.Value = quantity.Value()
	return nil
}

func (b Bytes) String() string { return resource.NewQuantity(*b.Value, resource.BinarySI).String() }

// Type names the value in a usage text.
func (Bytes) Type() string { return "quantity" }

// Count is a flag that takes a whole number, or 0 for no limit.
type Count int32

// Set implements flag.Value.
func (c *Count) Set(text string) error {
	number, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		return errors.New("want a whole number, or 0 for no limit")
	}
	*c = Count(number)
	return nil
}

func (c *Count) String() string { return strconv.Itoa(int(*c)) }

// Type names the value in a usage text.
func (*Count) Type() string { return "count" }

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
