package v1alpha1

import (
	"fmt"
	"strings"
	"time"
)

// ParseDuration reads an annotation such as "90s" or "5m". A bare number is in seconds.
func ParseDuration(text string, least, most time.Duration) (time.Duration, error) {
	trimmed := strings.TrimSpace(text)
	if strings.Trim(trimmed, "0123456789.") == "" {
		trimmed += "s"
	}
	duration, err := time.ParseDuration(trimmed)
	if err != nil || duration < least || duration > most {
		return 0, fmt.Errorf("%.40q is not a duration from %s to %s", text, least, most)
	}
	return duration, nil
}
