// Package podhttp calls a pod's hooks and probes.
package podhttp

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/netip"

	"drover.dev/drover/api/v1alpha1"
)

const maxHeaderBytes = 16 << 10

// client goes through no proxy and follows no redirect, so a call reaches the
// pod's own address and nothing else.
var client = &http.Client{
	Transport:     &http.Transport{DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxHeaderBytes},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// Do posts a JSON body, or without one gets. ctx must have a deadline. The caller closes the response's body.
func Do(ctx context.Context, hook v1alpha1.Hook, pod netip.Addr, body []byte) (*http.Response, error) {
	method := http.MethodGet
	if body != nil {
		method = http.MethodPost
	}
	request, err := http.NewRequestWithContext(ctx, method, hook.URL(pod), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	return client.Do(request)
}

// Excerpt returns as much of a refusal's body as goes into a status.
func Excerpt(response *http.Response) []byte {
	const maxBytes = 512
	text, _ := io.ReadAll(io.LimitReader(response.Body, maxBytes))
	return bytes.TrimSpace(text)
}
