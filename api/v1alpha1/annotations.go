package v1alpha1

import (
	"fmt"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const maxHookLength = 1024

// Hook is an HTTP endpoint of a pod, written "PORT/PATH" in an annotation.
//
// +kubebuilder:object:generate=false
type Hook struct {
	Port uint16
	Path string
}

// ParseHook reads "PORT/PATH", ignoring white space around it.
func ParseHook(text string) (Hook, error) {
	if len(text) > maxHookLength {
		return Hook{}, fmt.Errorf("it is longer than %d bytes", maxHookLength)
	}
	portText, path, found := strings.Cut(strings.TrimSpace(text), "/")
	if !found {
		return Hook{}, fmt.Errorf("%q is not of the form PORT/PATH", text)
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil || port == 0 {
		return Hook{}, fmt.Errorf("%q does not begin with a port from 1 to 65535", text)
	}
	if strings.ContainsFunc(path, func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune("?#%", r) }) {
		return Hook{}, fmt.Errorf("the path of %q may hold only printable ASCII, without spaces, ?, # or %%", text)
	}
	return Hook{Port: uint16(port), Path: "/" + path}, nil
}

// URL returns the endpoint on the pod with the given address. No hook can name another host.
func (h Hook) URL(pod netip.Addr) string {
	return (&url.URL{Scheme: "http", Host: netip.AddrPortFrom(pod, h.Port).String(), Path: h.Path}).String()
}

// DurationOr reads an annotation such as "90s" or "5m". A bare number is in seconds.
// It returns the default if the pod does not say, and along with an error.
func DurationOr(pod *corev1.Pod, annotation string, otherwise, least, most time.Duration) (time.Duration, error) {
	text, says := pod.Annotations[annotation]
	if !says {
		return otherwise, nil
	}
	trimmed := strings.TrimSpace(text)
	if strings.Trim(trimmed, "0123456789.") == "" {
		trimmed += "s"
	}
	duration, err := time.ParseDuration(trimmed)
	if err != nil || duration < least || duration > most {
		return otherwise, fmt.Errorf("%.40q is not a duration from %s to %s", text, least, most)
	}
	return duration, nil
}

// ParseSwitch reads an annotation that says yes or no.
func ParseSwitch(text string) (bool, error) { return strconv.ParseBool(strings.TrimSpace(text)) }

// SwitchOr returns what such an annotation says, or else a default.
func SwitchOr(pod *corev1.Pod, annotation string, otherwise bool) bool {
	if on, err := ParseSwitch(pod.Annotations[annotation]); err == nil {
		return on
	}
	return otherwise
}
